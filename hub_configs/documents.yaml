# The default for documents: a linear SVM on words, character n-grams, a frozen multilingual encoder, a frozen SigLIP 2 and colours.
model: linear
text_features: [bow, ngrams, encoder]
image_features: [backbone, colors]
feature_weights: null  # chosen by cross-validation
encoder: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
encoder_precision: auto
backbone: google/siglip2-base-patch16-224
svm_c: 0.5
balance: 1
label_names: true
max_tokens: 512
ngram_characters: 6000
