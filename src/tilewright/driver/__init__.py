"""Ties the stages together: from a source to a model that runs, by way of the cache."""
