# A linear SVM on a binary bag of words (Ma et al. 2021, Table 2). It trains on one of a document's labels.
model: linear
text_features: [bow]
image_features: []
image_pooling: concatenate
multi_label: false
