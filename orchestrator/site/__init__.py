"""Cluster onboarding: creates the profile, stages the tools and checks the result."""
