"""3D medical volumes with segmentation masks: NIfTI files, their cache, and patches."""
