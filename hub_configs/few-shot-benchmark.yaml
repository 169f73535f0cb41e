# Learning curves of the model for photographs, against the standard baselines on the same encoder.
study: benchmark
seeds: [0, 1, 2]
shots: [1, 4, 16]  # examples per class
test_images: 1000  # at most
label_counts: [16, 50, 100, 150]  # random labels of a binary concept
suggested_count: 50  # labels that `suggest_images` chooses, in rounds of 10
binary_concepts: 8  # at most, for each seed
