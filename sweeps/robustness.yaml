# Beyond the weather paper: each model in every weather and severity, and one model for all weathers.
# It runs on synthetic as it is, and needs a GPU at this size. For real data, add --set dataset=vru.
grid:
  dataset: [synthetic]
  method:
    - baseline
    - adasp
    - {name: allweather, method: allweather, set: {weather: mixed}}
  weather: [clean, fog, rain, mixed]
  seed: [0, 1, 2]
evaluate:
  weather:
    [
      clean, fog, rain, snow, night, motion,
      "fog:1", "fog:2", "fog:3", "fog:4", "fog:5",
      "rain:1", "rain:2", "rain:3", "rain:4", "rain:5",
    ]
