k: 100 # RecBole's default
shrink: 10.0 # slightly ahead of RecBole's 0 on ml-100k validation
