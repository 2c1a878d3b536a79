from hypothesis import settings

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
