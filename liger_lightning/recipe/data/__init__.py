"""Private: a recipe's data, in order: sources, files, formats, encoding, cache, packing, feed."""
