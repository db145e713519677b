"""A model as tables and dense state, whose rows can be read and written.

It knows nothing of tracking, and looking at a model never changes the model or an existing view.
"""
