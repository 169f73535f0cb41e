# Whether images improve document classification. The default document model, without and with a pretrained text encoder.
study: images
shares: [0.33]
systems:
  - {name: terms, recipe: documents, settings: {text_features: [bow, ngrams]}}
  - {name: terms + pretrained encoder, recipe: documents, curve: true, images_only: true}
