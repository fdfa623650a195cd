source: python_stdlib
