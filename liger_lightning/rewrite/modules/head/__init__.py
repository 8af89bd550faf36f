"""This package fuses the head with its loss."""
