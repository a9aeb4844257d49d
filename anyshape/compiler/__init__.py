"""The IR and what works on any IR: symbolic integers, shapes, modules, text, rewriting and pipelines."""
