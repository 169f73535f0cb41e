# The paper's VL-BERT for English. A GPU is recommended.
base: vlbert
bert: google-bert/bert-large-uncased
learning_rate: 2.0e-5
