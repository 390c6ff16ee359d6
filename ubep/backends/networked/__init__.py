"""What the engines that move rows with torch.distributed share: `collective`, and the one between fabrics."""
