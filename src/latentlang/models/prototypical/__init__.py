"""The networks that L3, LSL, retrieval and Meta share."""
