"""Reaching backends: transport, replicas, health and routing."""
