half_life_days: ~
use_times: true
