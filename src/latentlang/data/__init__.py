"""Loading of files, directories and Hub datasets as `datasets.Dataset` objects. No module here imports torch."""
