"""Speaker diarization of interviews: embeddings, clustering, roles and the review page."""
