selected_features: [categories] # RecBole's default names a field of ml-100k
