"""Recognise modules by their behaviour, swap their forward, undo that, and report. All of it is private."""

from . import pickles

pickles.register()
