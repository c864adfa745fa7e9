"""Statistics with the patient as the unit. Imports no torch."""
