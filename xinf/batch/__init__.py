"""Batch jobs that resume. The client or the API gives a job its way to reach the models."""
