# A change to a model's source is drift too, so the hook runs on every commit, with the plans as its args.
- id: codegen-check
  name: parallel-codegen check
  description: Check that parallel plans are sound and that their generated code is up to date.
  entry: python -m codegen check
  args: [plan.json]
  language: python
  pass_filenames: false
  always_run: true
