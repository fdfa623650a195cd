source: files
