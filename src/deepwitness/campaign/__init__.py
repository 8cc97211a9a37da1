"""The only judge: it runs what is proposed, and stores what is new or failing. Internal."""
