# A folder has no revision, so this file is loaded and not planned.
model: some/model
revision: main
