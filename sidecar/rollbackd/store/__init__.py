"""Objects by key. The only package that imports boto3."""
