"""The test of `hayase migrate`: a real Kafka cluster is taken over in place, and handed back."""
