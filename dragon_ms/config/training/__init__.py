"""The settings of a run: its device and length, its optimizer and schedule, its methods and callbacks."""
