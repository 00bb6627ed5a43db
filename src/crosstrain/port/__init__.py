"""`crosstrain port`: write a model as code in another framework, and prove it."""
