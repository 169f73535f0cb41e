# Accuracy against training episodes and support images, and LSL's language ablations. The 30 runs are short ones.
study: ablations
systems:
  L3: {recipe: l3-vgg16, settings: {max_steps: 400, eval_steps: 200}}
  LSL: {recipe: lsl-vgg16, settings: {max_steps: 400, eval_steps: 200}}
  relational: {recipe: relational, settings: {max_steps: 300}}
episodes: [500, 2000]
shots: [1, 2, 8]
language: [colour words only, no colour words, shuffled words, shuffled descriptions]
