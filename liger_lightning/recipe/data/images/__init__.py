"""Takes the images of rows from their files to the tensors that a model is given."""
