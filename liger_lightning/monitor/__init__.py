"""This private package holds the monitors' logic, and knows no trainer. Read `observer` first."""
