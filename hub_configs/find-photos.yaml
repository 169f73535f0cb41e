# The quality of `find` and `describe` on class directories, captions or boxes, against similarity search with two encoders.
study: photos
second_encoder: {backbone: facebook/dinov2-small, image_size: 168}
shots: 4
classes: 40  # at most
images: 100  # searched in all, and at least 8 of each class
captioned_images: 700  # the first, of those with captions or boxes
searches: 200  # in all, shared among the concepts
sortings: 12
