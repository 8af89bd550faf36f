"""Private: recognise modules by behaviour, swap their forward, undo that, and report."""
