"""This package recognises each kind of module that can be rewritten, and has what runs in its place."""
