"""The forms in which a posterior holds what the data explain, per unit of amplitude."""
