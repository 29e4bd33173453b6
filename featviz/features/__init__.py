"""One folder for each feature. `featviz/feature_list.py` lists those that have a task."""
