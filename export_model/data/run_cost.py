from export_model.data.search_samples import RunCost as RunCost  # transitional
