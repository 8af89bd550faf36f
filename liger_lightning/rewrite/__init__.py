"""This private package recognises modules by behaviour, swaps their forward, undoes that, and reports."""

from . import pickles

pickles.register()
