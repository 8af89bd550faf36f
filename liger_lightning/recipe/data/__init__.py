"""This package takes a recipe's data through sources, files, formats, tokens, packing and the feed."""
