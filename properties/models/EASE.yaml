reg_weight: 250.0 # RecBole's default, level with 500 on ml-100k validation
