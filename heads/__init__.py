"""Models and evaluation on top of a store. Imports the library; the library never imports it."""
