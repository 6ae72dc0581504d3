"""Choosing a model for a table. It takes NumPy arrays, and knows nothing of scikit-learn."""
