# Whether language helps on captioned photographs, as a bottleneck or as auxiliary supervision.
study: language
recipe: l3-photos
systems:
  - {name: Meta, settings: {method: meta}}
  - {name: LSL, settings: {method: lsl}, baselines: [Meta, LSL with shuffled captions]}
  - {name: L3, settings: {method: l3}, retrieval: true, baselines: [Meta, L3 with shuffled captions]}
  - {name: LSL with shuffled captions, settings: {method: lsl}, shuffle_captions: true, baselines: [Meta]}
  - {name: L3 with shuffled captions, settings: {method: l3}, shuffle_captions: true}
  - name: LSL with a pretrained text encoder
    settings: {method: lsl, text_encoder: &text_encoder sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2}
    baselines: [Meta, LSL]
  - name: L3 with a pretrained text encoder
    settings: {method: l3, text_encoder: *text_encoder}
    baselines: [Meta, L3]
seeds: [1, 2, 3]
settings:
  l3-photos: {max_steps: 300, per_device_train_batch_size: 64}
tuning:  # each system uses the entry with its best validation accuracy
  - {learning_rate: 5.0e-4, language_weight: 0.1}
  - {learning_rate: 2.0e-3, language_weight: 1}
  - {learning_rate: 1.0e-3, language_weight: 20}
shots: 4
train_pairs: 60  # of a positive and a negative episode, for each concept
validation_pairs: 20
test_pairs: 25
max_train_episodes: 20000  # in one fold: with many concepts, each gets fewer pairs
max_validation_episodes: 1000
max_test_episodes: 2000
