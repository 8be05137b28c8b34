"""Speaker similarity search. Only this package imports faiss."""
