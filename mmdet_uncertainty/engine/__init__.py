"""What plugs into mmengine, and the steps that run a model: training, predicting, export."""
