"""The tools that import and modify images, one module each: enroot and Apptainer."""
