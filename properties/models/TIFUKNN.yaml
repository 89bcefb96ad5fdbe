user_neighbours: 300 # the authors' value for Ta-Feng
group_count: 7 # the same
# On ta-feng validation, these three are 19% ahead of the authors' 0.9, 0.7 and 0.7.
within_decay_rate: 1.0
group_decay_rate: 0.9
alpha: 0.15
