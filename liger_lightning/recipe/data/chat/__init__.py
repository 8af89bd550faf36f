"""This package reads conversations from rows, renders them with the chat template, and cuts examples."""
