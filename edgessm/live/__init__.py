"""`edgessm run` and `edgessm explain`: a bundle on a file or a live stream, without torch."""
