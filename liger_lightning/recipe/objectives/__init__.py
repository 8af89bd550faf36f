"""This package holds a recipe's objectives: their settings, their data, their models and their losses."""
