"""Recognise modules by their behaviour, swap their forward, undo that, and report. All of it is private."""

from . import earlier_pickles

earlier_pickles.register()
